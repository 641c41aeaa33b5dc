from jaxsim.arrays import as_float as as_float
