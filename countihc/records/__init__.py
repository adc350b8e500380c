"""The record that each step stores for a slide."""
