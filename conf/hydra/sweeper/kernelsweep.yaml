_target_: hydra_plugins.kernelsweep.KernelSweeper
params: null
grids: null
