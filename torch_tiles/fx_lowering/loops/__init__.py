"""The loop IR: expression DAGs over named axes."""
