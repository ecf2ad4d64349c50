"""The node half: it runs on an execute node, measures its GPUs, and stays light."""
