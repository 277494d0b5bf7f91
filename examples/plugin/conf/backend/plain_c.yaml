_target_: plain_c.PlainC
compiler: cc
