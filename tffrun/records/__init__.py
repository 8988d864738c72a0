"""Reads records from any source, deals them to clients, splits and measures them.

    file or object -> Sheet -> Schema and Records -> ClientSource -> split -> Statistics

A format only delivers a `Sheet` of columns, and `schema` settles what they mean. The
driver and a site both run this code, so it needs no TensorFlow.
"""
