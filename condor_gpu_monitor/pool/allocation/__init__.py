"""The allocation table: who held each GPU when, from runs and leases. Reports over time are queries on it."""
