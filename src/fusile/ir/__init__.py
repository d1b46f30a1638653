"""The intermediate representation: sizes, shapes, instructions, modules, their text form and their meaning."""
