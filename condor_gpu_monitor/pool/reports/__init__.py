"""Answers to questions about past and present GPU use."""
