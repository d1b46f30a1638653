from fusile.cli import main

main(prog_name="fusile")
