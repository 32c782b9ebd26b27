"""Finds the line of a prompt that led to some words of the answer.

`quotes` finds the words, and `lines` splits the request. `suspects` ranks the lines with no model.
`bisection` tests them, on the evidence of `trials`: a model's logprobs, or its answers. `remote`
and `local` are the models.
"""
