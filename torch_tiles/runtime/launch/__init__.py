"""From `kernel[grid](...)` to a running kernel."""
