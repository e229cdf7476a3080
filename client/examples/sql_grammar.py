"""Write SQL that can only read, and only the columns that exist."""

import jackstay

QUERY = jackstay.Guide.ebnf(r"""
root      ::= "SELECT " column (", " column){0,3} " FROM customers" condition? ";"
column    ::= "id" | "name" | "email" | "age"
condition ::= " WHERE " ("id" | "age") (" = " | " < " | " > ") [0-9]{1,3}
""")

with jackstay.Client() as client:
    print(client.generate("Write SQL for the name and email of customers older than 30.", QUERY))
