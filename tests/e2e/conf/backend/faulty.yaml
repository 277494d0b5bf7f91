_target_: tests.faulty.Faulty
fault: none
others: ""
