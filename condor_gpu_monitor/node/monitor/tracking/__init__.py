"""Follows the startd's runs."""
