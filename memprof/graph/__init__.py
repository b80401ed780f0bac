"""The structure of a run: autograd nodes, phases, steps, places in the code, and data flow."""
