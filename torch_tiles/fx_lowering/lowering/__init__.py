"""From an ATen graph to the loop IR. The rules for each op are in `ops/`."""
