chain:
  name: shop.order
  description: Takes an order from the stock check to the courier.
  inputs:
    product: {type: string, enum: [teapot, kettle], required: true}
    units: {type: integer, minimum: 1, default: 1}
    city: {type: string, required: true}
  steps:
    - {name: stock, skill: shop.check_stock}
    - {name: quote, skill: shop.quote}        # runs beside `stock`
    - {name: reserve, skill: shop.reserve, when: steps.stock.available >= input.units}
    - {name: charge, skill: shop.charge, after: [reserve], when: steps.stock.available >= input.units}
    - {name: ship, skill: shop.ship, after: [charge], when: steps.charge != null}
  result:
    ordered: steps.charge != null
    charge_id: steps.charge.charge_id
