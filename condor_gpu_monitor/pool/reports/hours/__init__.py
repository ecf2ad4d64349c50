"""`report hours`: a cause and an owner for every installed GPU-hour."""
