"""All that workers and the compiler keep in files: checkpoints, traces and compiled programs."""
