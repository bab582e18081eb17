"""Matrix products, with a file for each family of instructions.

A family that works on registers is a function `accumulate`, which `in_registers.py` chooses by the dot's plan. One that
runs beside the threads has an opcode of its own, which `stage_operands` chooses, and is waited for by `wait_dots`.
"""
