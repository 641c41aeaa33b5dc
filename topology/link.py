from jaxsim.costs.numbers import as_float as as_float
