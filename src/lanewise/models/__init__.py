"""`accelerate`, `report` and `restore`, and the attention that transformers knows as "lanewise".

`import lanewise` loads `api`, `reports` and `registration`, so those three import no PyTorch.
"""
