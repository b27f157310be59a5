"""From a torch formula on rows of weights to the stages that a backend compiles."""
