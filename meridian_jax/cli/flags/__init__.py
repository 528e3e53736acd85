"""The definitions of the commands' flags.

Nothing here imports JAX, so that `--help` and a misspelt flag are answered at once. A command's
module has `define_flags`, and its docstring opens that command's help. The modules of `cli` that
read these flags re-export the definitions.
"""
