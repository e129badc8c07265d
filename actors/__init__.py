"""Generators and reward workers. Internal: users import only `rollstream`."""
