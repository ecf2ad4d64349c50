"""What Windows does in another way. The modules of `host` choose between this and Linux."""
