"""Compile pretrained DistilGPT-2 and compare its logits and gradients with eager's. Downloads about 350 MB."""

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
TEXT = "A compiler turns a program that people can read into one that a machine can"
TOLERANCE = 1e-3


def logits_and_gradients(model: torch.nn.Module, tokens: Tensor) -> dict[str, Tensor]:
    output = model(input_ids=tokens, labels=tokens, use_cache=False)
    gradients = torch.autograd.grad(output.loss, list(model.parameters()))
    return {"logits": output.logits.detach(), "gradients": torch.cat([gradient.flatten() for gradient in gradients])}


def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    # Plain PyTorch layers rather than kernels from the hub, and no dropout, so that both runs compute the same.
    model = AutoModelForCausalLM.from_pretrained(MODEL, use_kernels=False).to(device).eval()
    tokens = tokenizer(TEXT, return_tensors="pt").input_ids.to(device)

    expected = logits_and_gradients(model, tokens)
    results = logits_and_gradients(torch.compile(model, backend="tiles"), tokens)
    print(f"{TEXT} ...{tokenizer.decode(results['logits'][0, -1].argmax())}")
    for name, result in results.items():
        error = ((result - expected[name]).norm() / expected[name].norm()).item()
        print(f"{name}: relative distance from eager {error:.1e}")
        if not error <= TOLERANCE:
            raise SystemExit(f"The {name} differ from eager's")


if __name__ == "__main__":
    main()
