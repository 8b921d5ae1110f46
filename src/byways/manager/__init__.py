"""The resource manager: who is alive, and which proxy has which slice."""
