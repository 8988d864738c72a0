"""One module for each kind of file. Each delivers the sheets of `sheets`."""
