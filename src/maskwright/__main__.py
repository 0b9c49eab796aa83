from maskwright.cli import console

console()
