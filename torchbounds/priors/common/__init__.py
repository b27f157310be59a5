"""What families of every kind use: routes to a bound, blocks of rows, and Gaussian algebra."""
