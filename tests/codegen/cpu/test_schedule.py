"""Random programs whose loop nests get fused and reordered, against running their ops one at a time."""

import random

import pytest
import torch

SHAPES = [(9, 9), (2, 2), (16, 16), (35, 35)]


class InTorch:
    """Both interpreters hold square tiles, and spread what a reduction gives back over the square."""

    def __init__(self, memory):
        self.memory = memory

    def load(self, region, turned):
        return (self.memory[region].t() if turned else self.memory[region]).clone()

    def store(self, region, turned, x):
        self.memory[region].copy_(x.t() if turned else x)

    def poke(self, region, x):
        self.memory[region][0, 1] = x.sum().int() + self.memory[region][1, 0]

    def mix(self, x, y):
        return (x * 3 + y) ^ x

    def costly(self, x):
        return torch.fmod(x, 1001) * x

    def turn(self, x):
        return x.t()

    def fold(self, axis, x):
        return x.sum(axis, keepdim=True).int().expand_as(x)

    def scan(self, axis, x):
        return x.cumsum(axis).int()

    def loop(self, count, body, carried):
        for _ in range(count):
            carried = body(carried)
        return carried


class InKernel:
    def __init__(self, k, shape):
        self.k, self.shape = k, shape

    def pointers(self, region, turned):
        places = self.k.iota(*self.shape)
        return self.k.offset(self.k.parameters[region], self.turn(places) if turned else places)

    def load(self, region, turned):
        return self.k.load(self.pointers(region, turned))

    def store(self, region, turned, x):
        self.k.store(self.pointers(region, turned), x)

    def poke(self, region, x):
        k, start = self.k, self.k.parameters[region]
        total = k.fold("reduce", "add", k.fold("reduce", "add", x, axis=1), axis=0)
        k.store(k.offset(start, 1), k.add(total, k.load(k.offset(start, self.shape[1]))))

    def mix(self, x, y):
        return self.k.xor(self.k.add(self.k.mul(x, 3), y), x)

    def costly(self, x):
        return self.k.mul(self.k.rem(x, 1001), x)

    def turn(self, x):
        return self.k.permute(x, order=(1, 0))

    def fold(self, axis, x):
        k = self.k
        for dim in [1, 0] if axis is None else [axis]:
            x = k.expand_dims(k.fold("reduce", "add", x, axis=dim), axis=dim)
        return k.to_shape(x, self.shape)

    def scan(self, axis, x):
        return self.k.fold("scan", "add", x, axis=axis)

    def loop(self, count, body, carried):
        return self.k.loop((0, count, 1), lambda counter, *tiles: body(list(tiles)), *carried)


def play(seed, machine, tiles, depth=0):
    """The same seed makes the same choices on either machine."""
    chance, tiles = random.Random(seed), list(tiles)
    for _ in range(chance.randint(3, 9)):
        x, y, flag = chance.choice(tiles[-3:]), chance.choice(tiles), chance.random() < 0.3
        match chance.choice(["load", "store", "mix", "fold"] * 2 + ["poke", "costly", "turn", "scan", "loop"]):
            case "load":
                tiles.append(machine.load(chance.randrange(3), flag))
            case "store":
                machine.store(chance.randrange(1, 3), flag, x)
            case "poke":
                machine.poke(chance.randrange(1, 3), x)
            case "mix":
                tiles.append(machine.mix(x, y))
            case "fold":
                tiles.append(machine.fold(chance.choice([0, 1, None]), x))
            case "scan":
                tiles.append(machine.scan(int(flag), x))
            case "costly" | "turn" as name:
                tiles.append(getattr(machine, name)(x))
            case "loop" if depth < 2:
                inner = chance.random()

                def body(carried, inner=inner, outer=tuple(tiles)):
                    return play(inner, machine, [*outer, *carried], depth + 1)

                tiles += machine.loop(chance.randrange(4), body, [x, y])
    return [tiles[-1], chance.choice(tiles)]


@pytest.mark.parametrize("seed", range(30))
def test_a_random_program(kernel, seed):
    shape = SHAPES[seed % len(SHAPES)]
    actual = torch.randint(-99, 99, (5, *shape), dtype=torch.int32)
    expected, k = actual.clone(), kernel(*actual, distinct=seed % 5 > 0)
    for machine in (InTorch(expected), InKernel(k, shape)):
        for region, tile in enumerate(play(seed, machine, [machine.load(0, False), machine.load(1, False)]), 3):
            machine.store(region, False, tile)
    k.run()
    assert torch.equal(actual, expected)
