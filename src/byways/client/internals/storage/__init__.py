"""Has the workers write and read arrays in files, for Orbax and for `load_safetensors`."""
