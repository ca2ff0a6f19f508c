"""The PTX runner: it executes what nvcc makes of csrc/cuda, on the CPU.

nvcc turns each `.cu` file into host code, which launches kernels, and PTX, the assembly language of
the kernels. The host code runs as it is, and the PTX is interpreted:

    build.py     runs nvcc, with native/cudart.cpp in place of the CUDA runtime
    parse.py     reads PTX text into functions and instructions
    flow.py      orders a function's code so that lanes that part will meet again
    link.py      turns a kernel and the functions that it calls into arrays of numbers
    execute.py   hands those to the interpreter, in native/
    device.py    sends CPU tensors through the real CUDA backend to all of the above
    profile.py   counts the instructions that the benchmark's workloads execute
    registers.py asks ptxas for the registers and spills of each kernel

An instruction that the interpreter does not know is an error. To add one, `define` it in
native/integers.cpp, floats.cpp, accesses.cpp or control.cpp, and give it a row in
tests/cuda/test_instructions.py.
"""
