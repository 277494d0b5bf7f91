_target_: my_masks.Columns
columns: [0, 2]
