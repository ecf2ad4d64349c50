"""The commands of the node half."""
