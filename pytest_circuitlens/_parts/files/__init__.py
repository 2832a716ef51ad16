"""Reading the files that hold directions and sparse dictionaries.

These modules know other libraries' formats (safetensors, GGUF, SAELens, sparsify), and never run code from a file.
`Direction` and `Dictionary`, in the folder above, are built from what they return.
"""
