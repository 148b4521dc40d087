"""Rows, priority trees and kernels, and the shard that serves them."""
