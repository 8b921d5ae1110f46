"""CPU workers, with Gloo between hosts."""
