"""The platform for CPU workers, which use Gloo for collectives between hosts."""
