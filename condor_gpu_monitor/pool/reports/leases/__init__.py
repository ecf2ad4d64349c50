"""How leases are used."""
