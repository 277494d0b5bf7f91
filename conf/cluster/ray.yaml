kind: ray
address: null
