"""What runs beside the threads: the copy engine (TMA), its rings of mbarriers, and the roles that warps take."""
