"""A stand-in for ManiSkill's engine, on a machine with no Vulkan device."""

from sapien import render  # noqa: F401
