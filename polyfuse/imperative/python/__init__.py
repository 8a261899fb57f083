"""An interpreter of syntax trees that records statements in place of running them."""
