"""Where the elements of a tile lie: in which thread and register, or where in shared memory."""
