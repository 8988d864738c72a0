"""Masked sums and differential privacy. docs/privacy.md states the guarantees.

It needs no TensorFlow. The cryptography is `cryptography`'s, and the accountants are
`dp_accounting`'s.
"""
