"""The Hugging Face models that `benchmarks.models` times, with random weights."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import transformers as hf


class Workload(NamedTuple):
    model: torch.nn.Module
    inputs: dict[str, Any]
    train: bool = False
    autocast: bool = False
    flops: int = 0  # of the products that the maths needs
    nbytes: int = 0  # of the weights and cache that a step must read
    reset: Callable[[], None] = lambda: None  # puts back state that steps use up


def _tokens(batch: int, length: int, train: bool = False, vocabulary: int = 30000) -> dict[str, Any]:
    ids = torch.randint(vocabulary, (batch, length))
    return {"input_ids": ids, "labels": ids} if train else {"input_ids": ids}


def llama(layers: int) -> torch.nn.Module:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_attention_heads": 32, "num_key_value_heads": 8}
    config = hf.LlamaConfig(vocab_size=128256, num_hidden_layers=layers, use_cache=False, **sizes)
    return hf.LlamaForCausalLM(config).bfloat16()


def _gpt2_train() -> Workload:
    return Workload(hf.GPT2LMHeadModel(hf.GPT2Config(use_cache=False)), _tokens(16, 1024, True), True, True)


def _resnet50_train() -> Workload:
    model = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000)).to(memory_format=torch.channels_last)
    images = torch.randn(128, 3, 224, 224).contiguous(memory_format=torch.channels_last)
    return Workload(model, {"pixel_values": images, "labels": torch.randint(1000, (128,))}, True, True)


def _vit_infer() -> Workload:
    return Workload(hf.ViTModel(hf.ViTConfig()).bfloat16(), {"pixel_values": torch.randn(128, 3, 224, 224).bfloat16()})


MODELS: dict[str, Callable[[], Workload]] = {
    "gpt2_train": _gpt2_train,
    "llama_train": lambda: Workload(llama(4), _tokens(4, 2048, True), True),
    "resnet50_train": _resnet50_train,
    "vit_infer": _vit_infer,
    "bert_latency": lambda: Workload(hf.BertModel(hf.BertConfig()).bfloat16(), _tokens(1, 128)),
    "llama_latency": lambda: Workload(llama(16), _tokens(1, 8)),
}


def by_name(name: str, batch: int, length: int, train: bool) -> Workload:
    """A text or image model, from a model type such as "qwen2", a repository on the Hub, or a folder."""
    config = hf.AutoConfig.for_model(name) if name in hf.CONFIG_MAPPING else hf.AutoConfig.from_pretrained(name)
    config.use_cache = False
    model = hf.AutoModel.from_config(config)
    if not train:
        model = model.bfloat16()
    if model.main_input_name == "input_ids":
        inputs = _tokens(batch, length, vocabulary=config.get_text_config().vocab_size)
        if config.is_encoder_decoder:
            inputs["decoder_input_ids"] = inputs["input_ids"].clone()
    elif model.main_input_name == "pixel_values":
        side = getattr(config, "image_size", 224)
        inputs = {"pixel_values": torch.randn(batch, config.num_channels, side, side, dtype=model.dtype)}
    else:
        raise ValueError(f"{name} takes {model.main_input_name}; only input_ids and pixel_values can be made up")
    return Workload(model, inputs, train, autocast=train)
