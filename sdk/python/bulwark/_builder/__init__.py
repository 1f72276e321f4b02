"""Makes a component from a Python entry file. `bulwark build` runs it, with the packages of toolchain.txt."""
