"""Running a user's rewards, environments and tools in child processes that can be killed."""
