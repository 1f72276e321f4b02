openapi: 3.1.0
info: {title: Thé shop, version: 1}
servers:
  - url: https://{region}.shop.test/v1
    variables: {region: {default: api}}
paths:
  /orders/{order-id}:
    get:
      operationId: getOrder
      responses:
        200:
          content:
            application/json:
              schema: {$ref: '#/components/schemas/Order'}
  /refunds:
    POST:
      parameters: [{$ref: '#/components/parameters/Key'}]
      responses:
        400: {description: no}
        201:
          content:
            application/json:
              examples: {one: {value: {id: re_1, reason: null}}}
components:
  parameters:
    Key: {in: header, name: Idempotency-Key}
  schemas:
    Order:
      allOf:
        - properties: {item: {type: string, example: thé 🫖}, country: {enum: [NO]}}
        - properties: {parent: {$ref: '#/components/schemas/Order'}}
