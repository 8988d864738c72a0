"""Masked sums and differential privacy. See docs/trust.md and docs/privacy.md.

It needs no TensorFlow. The cryptography is `cryptography`'s, and the accountants are
`dp_accounting`'s.
"""
