"""On an execute node: from the leases to the expressions that its startd enforces."""
