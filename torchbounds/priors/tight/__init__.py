"""What `tight` gains from the shape of a logistic, softmax or Poisson loss, under any prior."""
