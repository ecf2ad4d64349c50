"""Mail to the owners of jobs and leases, and to operators."""
